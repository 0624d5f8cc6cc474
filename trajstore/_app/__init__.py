"""What people use without Python: the command line, pictures and the viewer."""
