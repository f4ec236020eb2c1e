"""A drop-in chat endpoint, which answers with the best of several replies of a policy."""
