"""From steps to the stages of a build. Nothing here reads or writes."""
