"""Reruns the reference on the candidate's values. Only this part of a diff needs torch."""
