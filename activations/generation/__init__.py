"""Write replies, greedily or by sampling."""
