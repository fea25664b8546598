//! Which nodes read which.

use std::collections::BTreeSet;

use super::{Kind, Node, Project};

/// Nodes by their positions in the project.
pub(super) type Nodes = BTreeSet<usize>;

impl Project {
    /// The nodes that a node names with `ref` or `source`.
    pub fn parents<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        self.compiled(node).parents.iter().map(|parent| &self.nodes[*parent])
    }

    /// Everything that a node reads, directly or not.
    pub fn upstream(&self, node: &Node) -> BTreeSet<usize> {
        self.ancestors(&Nodes::from([node.index]), usize::MAX)
    }

    /// The series whose extracts a node's SQL sees: those upstream of it, but not behind a snapshot.
    pub fn series_read_by(&self, node: &Node) -> BTreeSet<usize> {
        let mut read = walk(&Nodes::from([node.index]), usize::MAX, |edge| {
            let parents = edge.iter().flat_map(|at| self.parents(&self.nodes[*at]));
            parents.filter(|parent| parent.kind != Kind::Snapshot).map(|parent| parent.index).collect()
        });
        let is_series = |node: &Node| node.kind == Kind::Source && self.source(node).is_ok_and(|it| it.is_series());
        read.retain(|at| is_series(&self.nodes[*at]));
        read
    }

    /// Compiles only the nodes that it passes.
    pub(super) fn ancestors(&self, from: &Nodes, depth: usize) -> Nodes {
        walk(from, depth, |edge| edge.iter().flat_map(|at| self.compiled(&self.nodes[*at]).parents.clone()).collect())
    }

    pub(super) fn descendants(&self, from: &Nodes, depth: usize) -> Nodes {
        walk(from, depth, |edge| self.children(edge, |_| true))
    }

    /// Those of the `eligible` nodes that read any of `parents`.
    pub(super) fn children(&self, parents: &Nodes, eligible: impl Fn(&Node) -> bool) -> Nodes {
        let reads_one = |node: &Node| self.parents(node).any(|parent| parents.contains(&parent.index));
        self.nodes.iter().filter(|node| eligible(node) && reads_one(node)).map(|node| node.index).collect()
    }

    /// Parents before children, and otherwise in the order of their definitions. A cycle is left for compiling to report.
    pub(super) fn in_order(&self, chosen: &Nodes) -> Vec<&Node> {
        let mut order = Vec::new();
        let mut seen = Nodes::new();
        let mut stack: Vec<_> = chosen.iter().rev().map(|index| (*index, false)).collect();
        while let Some((index, are_parents_done)) = stack.pop() {
            let node = &self.nodes[index];
            if are_parents_done {
                order.extend(chosen.contains(&index).then_some(node));
            } else if seen.insert(index) {
                stack.push((index, true));
                stack.extend(self.compiled(node).parents.iter().rev().map(|parent| (*parent, false)));
            }
        }
        order
    }
}

/// What up to `depth` steps reach.
fn walk(from: &Nodes, depth: usize, step: impl Fn(&Nodes) -> Nodes) -> Nodes {
    let mut reached = Nodes::new();
    let mut edge = from.clone();
    for _ in 0..depth {
        edge = &step(&edge) - &reached;
        if edge.is_empty() {
            break;
        }
        reached.extend(&edge);
    }
    reached
}
