"""`export_generate`'s own work. Imported only when it is called, since it needs transformers."""
