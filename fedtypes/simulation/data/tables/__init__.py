"""Tables as client data.

A file or frame becomes `Cells` (`csv_files`, `typed`), whose columns become `Values` (`loading`), which a
`TableSchema` turns into arrays (`encoding`). Only the first two steps use PyArrow, and load on first use.
"""
