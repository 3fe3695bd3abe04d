"""Any small linear program."""
