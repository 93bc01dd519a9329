"""The Python interface that `kettle` exports. `functions` has a function for each main command."""
