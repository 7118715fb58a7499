"""The steps of a case: plan, record, measure, judge and explain."""
