"""What every pass needs: building a graph, rebuilding one, and running one."""
