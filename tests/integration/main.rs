//! Tests that run the real binary, as one program so that it is linked once.

mod cases;
mod cli;
mod config;
mod dbt_freshness;
mod dbt_project;
mod dbt_scenarios;
mod dbt_tests;
mod docs;
mod evolving;
mod format_1;
mod formats;
mod formats_recipes;
mod formats_typed;
mod init;
mod mishaps;
mod reading;
mod storage;
mod support;
mod upkeep;
