"""Other libraries' formats. Each importer lies beside its exporter."""
