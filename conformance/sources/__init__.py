"""Where calls come from, besides the tests that write them out."""
