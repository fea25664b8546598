//! `lakesnap init`.

use clap::Args;

use super::Status;
use super::session::Session;
use crate::commands;
use crate::model::{Result, counted};

#[derive(Args)]
pub struct Init {
    /// An extract, or a folder of dated extracts: a path or a URL
    location: String,
    /// The key's columns, where they should not be searched for
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    unique_key: Vec<String>,
}

impl Init {
    pub fn run(self, session: &Session) -> Result<Status> {
        let Session { global, console, context, .. } = session;
        let draft = commands::init::run(&self.location, &self.unique_key, &global.config, context)?;
        let rows = counted(draft.rows, "row");
        let columns = counted(draft.columns.len(), "column");
        let changes = draft.updated_at.as_ref().map_or("comparing values".to_owned(), |column| format!("`{column}`"));
        console.say(format!("read {rows} of {columns} in {}", draft.extract));
        console.say(format!(
            "wrote {}: snapshot `{}` of {}, keyed by `{}`, which finds changes by {changes}",
            global.config.display(),
            draft.snapshot,
            draft.location,
            draft.unique_key.join("`, `"),
        ));
        console.hint("check the key in that file, then run `lakesnap snapshot`");
        console.document(&draft);
        Ok(Status::Success)
    }
}
