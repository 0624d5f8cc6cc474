"""What a column holds: the schema, kinds of column, users' values, codecs, images and video."""
