//! `dbt snapshot` for the lakehouse.

mod columnar;
mod model;
mod ops;
mod storage;
