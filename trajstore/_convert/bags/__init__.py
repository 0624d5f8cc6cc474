"""Reads MCAP files, ROS 1 bags and ROS 2 bags. `bag_reader.py` tells how the parts fit."""
