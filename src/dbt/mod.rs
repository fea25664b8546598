//! Running a project's nodes as dbt does: in the order of their graph, with its tests, freshness checks and artifacts.

pub mod artifacts;
pub mod build;
pub mod compile;
pub mod data_tests;
pub mod freshness;
pub mod runner;
