"""The `disassembly` task. The `disassembler` reads `listings` into `machine_code`."""
