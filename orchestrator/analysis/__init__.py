"""What is concluded from the records: verdicts, results, comparisons and findings."""
