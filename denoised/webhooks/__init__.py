"""Tell callers when their jobs end, from stock RQ workers."""
