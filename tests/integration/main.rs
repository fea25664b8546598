//! Tests that run the real binary, as one program so that it is linked once.

mod cli;
mod config;
mod dbt_freshness;
mod dbt_project;
mod dbt_scenarios;
mod dbt_tests;
mod support;
