"""Terminal output. It goes to stderr, and users' text is never read as markup."""
