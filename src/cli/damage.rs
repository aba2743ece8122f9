//! Reading past items whose stored JSON is damaged.

use anyhow::Result;

use super::{
    exit::Exit,
    output::{counted, note, partition_key},
};
use crate::{model::quote, proto};

#[derive(clap::Args)]
pub struct Damage {
    /// Pass over items whose stored JSON is damaged, name them, and exit with 8
    #[arg(long)]
    pub skip_damaged: bool,
    #[arg(skip)]
    count: u64,
}

impl Damage {
    /// Names what one page passed over.
    pub fn note(&mut self, damage: Option<proto::Damage>) {
        let Some(proto::Damage { count, items }) = damage else { return };
        for item in items {
            note(&format!(
                "the item {} in partition {} is damaged",
                quote(&item.id),
                partition_key(item.partition_key.as_ref())
            ));
        }
        self.count += count.unsigned_abs();
    }

    pub fn finish(&self) -> Result<()> {
        match self.count {
            0 => Ok(()),
            count => Err(Exit::RecordsRejected.because(format!("passed over {}", counted(count, "damaged item")))),
        }
    }
}
