/* Threads that end with the call that starts them, so that a process can fork at any time. */
#include <pthread.h>

#include "gather.h"

/* Calls `work` on this thread with the first of `arguments`, and on a new thread with each other.
 * They take their tasks from one queue, so the others make up for one that cannot start. */
void run_on_threads(void *(*work)(void *), void **arguments, int count)
{
    pthread_t threads[MAX_THREADS];
    int started = 0;
    for (int i = 1; i < count; i++)
        started += pthread_create(&threads[started], NULL, work, arguments[i]) == 0;
    work(arguments[0]);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
}
