"""Text that people write (`documents`, `quantities`) and read (`display`)."""
