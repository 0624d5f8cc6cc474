/* The two operations of `SumTree`, whose methods in Python are the reference for these. */
#include "gather.h"

#define JUST_UNDER (1 - 0x1p-52)

/* False, with nothing changed, if a slot is no leaf. */
bool sums_set(const Sums *tree, const int64_t *slots, const double *weights, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (slots[i] < 0 || slots[i] >= tree->num_leaves)
            return false;
    for (int64_t i = 0; i < count; i++)
        tree->levels[0][slots[i]] = weights[i];
    for (int level = 1; level < tree->depth; level++)
        for (int64_t i = 0, previous = -1; i < count; i++) {
            int64_t parent = slots[i] >> (FAN_BITS * level);
            if (parent == previous)
                continue;
            const double *children = tree->levels[level - 1] + parent * FAN;
            double sum = 0;
            for (int child = 0; child < FAN; child++)
                sum += children[child];
            tree->levels[level][previous = parent] = sum;
        }
    return true;
}

/* The first of `count` nodes whose running sum exceeds `*left`, which loses the sum before it. */
static int64_t descend(const double *running, int64_t count, double *left)
{
    double most = running[count] * JUST_UNDER;
    *left = *left < most ? *left : most;
    int64_t node = 0;
    for (; count > 1; count -= count / 2)
        node += running[node + count / 2] <= *left ? count / 2 : 0;
    *left -= running[node];
    return node;
}

static void accumulate(const double *nodes, int64_t count, double *running)
{
    double sum = running[0] = 0;
    for (int64_t node = 0; node < count; node++)
        running[node + 1] = sum += nodes[node];
}

/* `left` comes with the fractions, and is used up. All draws go down one level at a time, so that
 * their waits for memory overlap. */
void sums_find(const Sums *tree, double *left, int64_t *slots, int64_t count)
{
    double running[MAX_TOP + 1];
    int64_t top = tree->num_leaves >> (FAN_BITS * (tree->depth - 1));
    accumulate(tree->levels[tree->depth - 1], top, running);
    for (int64_t i = 0; i < count; i++) {
        left[i] *= running[top];
        slots[i] = descend(running, top, &left[i]);
    }
    for (int level = tree->depth - 2; level >= 0; level--) {
        for (int64_t i = 0; i < count; i++)
            for (int child = 0; child < FAN; child += 8)
                __builtin_prefetch(tree->levels[level] + slots[i] * FAN + child);
        for (int64_t i = 0; i < count; i++) {
            accumulate(tree->levels[level] + slots[i] * FAN, FAN, running);
            slots[i] = slots[i] * FAN + descend(running, FAN, &left[i]);
        }
    }
}
