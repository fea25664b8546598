//! Column types, and converting values between them and from text, exactly or not at all.

pub mod cast;
pub mod millisecond_times;
pub mod numbers;
pub mod text_format;
pub mod times;
pub mod types;
