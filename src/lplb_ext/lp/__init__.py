"""Any small linear program in standard form."""
