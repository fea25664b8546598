//! `compile`: rendering a node's SQL into `target/compiled/`, and checking it. Only a template that asks for data reads any.

use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use super::artifacts;
use super::runner::{Outcome, Verdict};
use crate::commands::snapshot::queries;
use crate::context::Context;
use crate::history::relations::{Opener, Pick};
use crate::model::secrets::scrub;
use crate::model::{ErrorKind, Input, Result};
use crate::project::{Kind, Node, Project};
use crate::sql;

/// A snapshot whose `relation` is a location has neither field.
#[derive(Serialize)]
pub struct Compiled {
    pub compiled_code: Option<String>,
    pub compiled_path: Option<PathBuf>,
}

pub fn run(project: &Project, node: &Node, ctx: &Context) -> Result<Outcome<Compiled>> {
    let query = match node.kind {
        Kind::Snapshot => match project.snapshot(&node.name)?.input {
            Input::Query(query) => Some(query),
            Input::Source(_) => None,
        },
        _ => Some(project.query(node)?),
    };
    let mut sql = project.sql(node).map(str::to_owned);
    let mut message = "compiled";
    for (position, query) in query.iter().flat_map(queries).enumerate() {
        let rendered = match query.template.as_ref().map(|_| Opener::new(ctx, &Pick::default()).rendered(query)) {
            None => query.sql.clone(),
            Some(Ok(rendered)) => rendered,
            Some(Err(error)) if error.kind == ErrorKind::Config => return Err(error),
            // There may be no extract yet.
            Some(Err(_)) => {
                message = "compiled in part, as a template reads tables that cannot be opened";
                continue;
            }
        };
        match sql::check(&rendered, &query.settings) {
            Ok(()) => {}
            Err(error) if position > 0 => return Err(error.within(&query.label)),
            // An analysis is often text for another tool, such as DDL or generated YAML.
            Err(error) if node.kind == Kind::Analysis => {
                ctx.warn(format!("`show` cannot run {node}: {}", error.message))
            }
            Err(error) => return Err(error),
        }
        if position == 0 {
            sql = sql.map(|_| rendered);
        }
    }
    let sql = sql.as_deref();
    let compiled_path = sql.map(|_| path_of(project, node));
    sql.zip(compiled_path.as_ref())
        .map(|(sql, path)| artifacts::write(path, &format!("{}\n", scrub(sql))))
        .transpose()?;
    Ok(Outcome::new(Verdict::Success, message, Compiled { compiled_code: sql.map(str::to_owned), compiled_path }))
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
