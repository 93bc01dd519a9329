"""kettle as a server: `http` grades for other programs, and `mcp` gives agents the tools."""
