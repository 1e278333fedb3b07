"""Measures what a job uses: each supervisor samples its replica, and the leader adds the samples up."""
