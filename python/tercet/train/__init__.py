"""What `tercet train` and `tercet generate` are made of. The commands are public; these modules are not."""
