//! Cutting dbt's top-level blocks, which Jinja itself does not know, out of a file.

use std::sync::LazyLock;

use regex::Regex;

use crate::model::Result;
use crate::project::files::Text;

/// A `{% snapshot %}`, `{% macro %}` or `{% test %}` block.
pub struct Block {
    pub kind: String,
    pub name: String,
    /// From the end of the name to the start of the closing tag: the parameters, the tag's end, and the content.
    pub rest: Text,
}

impl Block {
    /// What lies between the two tags.
    pub fn content(&self) -> Text {
        let start = self.rest.text.find("%}").map_or(0, |end| end + 2);
        Text { at: self.rest.at_offset(start), text: self.rest.text[start..].to_owned() }
    }
}

pub fn blocks(file: &Text) -> Result<Vec<Block>> {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        let skipped = r"\{#.*?#\}|\{%-?\s*raw\s*-?%\}.*?\{%-?\s*endraw\s*-?%\}";
        let tag = r"\{%(?<trim>-)?\+?\s*(?<end>end)?(?<kind>snapshot|macro|test)\b\s*(?<name>\w*)";
        Regex::new(&format!("(?s){skipped}|{tag}")).expect("the pattern is valid")
    });
    let mut blocks = Vec::new();
    let mut open = None::<regex::Captures>;
    for tag in TAG.captures_iter(&file.text).filter(|tag| tag.name("kind").is_some()) {
        let kind = &tag["kind"];
        let start = tag.get_match().start();
        match (&open, tag.name("end")) {
            (None, None) if tag["name"].is_empty() => {
                return Err(file.at_offset(start).error(format!("`{{% {kind} %}}` needs a name")));
            }
            (None, None) => open = Some(tag),
            (Some(opening), Some(_)) if &opening["kind"] == kind => {
                let after_name = opening.get_match().end();
                let rest = &file.text[after_name..start];
                let rest = if tag.name("trim").is_some() { rest.trim_end() } else { rest };
                let rest = Text { at: file.at_offset(after_name), text: rest.to_owned() };
                blocks.push(Block { kind: kind.to_owned(), name: opening["name"].to_owned(), rest });
                open = None;
            }
            (Some(opening), None) if &opening["kind"] == kind => break,
            (None, Some(_)) => return Err(file.at_offset(start).error(format!("`{{% end{kind} %}}` ends nothing"))),
            (Some(_), _) => {}
        }
    }
    match open {
        Some(tag) => Err(file
            .at_offset(tag.get_match().start())
            .error(format!("{} `{}` has no `{{% end{} %}}`", &tag["kind"], &tag["name"], &tag["kind"]))),
        None => Ok(blocks),
    }
}
