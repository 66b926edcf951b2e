"""What training needs of the coordinator: groups, jobs and parameter servers."""
