"""A Ray Dataset with a row a step."""

from typing import Any

from trajstore._columns import values
from trajstore._columns.kinds import kind_of
from trajstore._read import step_table
from trajstore._read.selection import Selection, block, rows_per_block
from trajstore.errors import needs_extra


def to_ray(selection: Selection) -> Any:
    with needs_extra("ray"):
        import ray.data

    schema = selection.schema
    selection.source.check_readable(selection.state, schema)
    size = rows_per_block(step_table.row_bytes(selection, schema))

    def read(numbers: dict[str, Any]) -> dict[str, Any]:
        ids, steps, stored = block(selection, schema, int(numbers["id"][0]) * size, size)
        columns = dict(zip(step_table.address_labels(schema), (ids, steps), strict=True))
        for name, column in schema.items():
            with values.damage_in(name):
                columns[name] = kind_of(column).to_numpy(stored[name])
        return columns

    count = -(-selection.num_steps // size)
    return ray.data.range(count, override_num_blocks=max(count, 1)).map_batches(read, batch_size=1)
