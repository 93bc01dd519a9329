"""The Python interface that `kettle` exports. A function for each main command."""
