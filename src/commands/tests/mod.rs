//! The writing commands, run in this process on a store in memory, against a model and against faults.
//!
//! Every test prints its seed when it fails. `LAKESNAP_SEEDS` multiplies the number of seeds, for a soak.

mod clean_up;
mod consumers;
mod damage;
mod fast_paths;
mod faults;
mod faulty_store;
mod fixture;
mod histories;
mod model;
mod plans;
mod repairs;
mod requests;
mod sequences;

use crate::fuzz::seeds;
