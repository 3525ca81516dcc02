"""`rocmbuild all`: the request, the twelve stages that carry it out, and their outcomes."""
