"""What `tercet ep simulate` is made of. The command is public; these modules are not."""
