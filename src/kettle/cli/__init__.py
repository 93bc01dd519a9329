"""The `kettle` command: thin views of the packages below. Heavy imports wait until one runs.

`app` holds the table of commands, and `settings` derives their flags from the records. `options`,
`progress` and the two views are shared. Each other module holds the commands of one topic.
"""
