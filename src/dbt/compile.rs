//! `compile`: rendering a node's SQL into `target/compiled/`, without reading any data.

use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use super::artifacts;
use super::runner::{Outcome, Verdict};
use crate::model::Result;
use crate::model::secrets::scrub;
use crate::project::{Kind, Node, Project};

/// A snapshot whose `relation` is a location has neither field.
#[derive(Serialize)]
pub struct Compiled {
    pub compiled_code: Option<String>,
    pub compiled_path: Option<PathBuf>,
}

pub fn run(project: &Project, node: &Node) -> Result<Outcome<Compiled>> {
    match node.kind {
        Kind::Snapshot => drop(project.snapshot(&node.name)?),
        _ => drop(project.query(node)?),
    }
    let sql = project.sql(node);
    let compiled_path = sql.map(|_| path_of(project, node));
    sql.zip(compiled_path.as_ref())
        .map(|(sql, path)| artifacts::write(path, &format!("{}\n", scrub(sql))))
        .transpose()?;
    Ok(Outcome::new(Verdict::Success, "compiled", Compiled { compiled_code: sql.map(str::to_owned), compiled_path }))
}

/// As in dbt, a file that can define several nodes becomes a folder.
fn path_of(project: &Project, node: &Node) -> PathBuf {
    /// File systems take names of up to 255 bytes, and a test's name holds all its arguments.
    const LONGEST_NAME: usize = 200;
    let source = Path::new(project.name()).join(node.path());
    let mut path = project.target_folder().join("compiled");
    path.extend(source.components().filter(|part| matches!(part, Component::Normal(_))));
    if node.kind != Kind::Snapshot && source.extension().is_some_and(|extension| extension == "sql") {
        return path;
    }
    let mut name = node.name.replace(['/', '\\'], "_");
    if name.len() > LONGEST_NAME {
        name = format!("{}_{}", &name[..name.floor_char_boundary(LONGEST_NAME)], node.index);
    }
    path.join(format!("{name}.sql"))
}
