"""How a reply or a choice is graded: by the matcher, a judge or a formula."""
