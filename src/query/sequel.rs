//! What a query that had to read all its candidates has learnt of its later pages: which items they come from, in order.
//!
//! It holds positions and keys, and no rows. Each page reads and judges its items afresh, so it never shows one
//! that has expired or been deleted. It can miss one that was written since. The items of one group, or of one distinct
//! row, share a position. None of those may be missed, so the store drops such a sequel after a write.

use std::ops::Range;

/// Past this it keeps the lower half, and a page beyond those scans again.
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Sequel {
    bytes: Vec<u8>,
    rows: Vec<Row>,
    /// It lacks the positions up to this one, which were on earlier pages.
    floor: Option<Vec<u8>>,
    /// It lacks the positions from this one on.
    pub ceiling: Option<Vec<u8>>,
}

#[derive(Clone, Debug)]
struct Row {
    position: Range<u32>,
    /// The key follows the position.
    key_end: u32,
}

impl Sequel {
    pub fn after(floor: Option<&[u8]>) -> Self {
        Self { floor: floor.map(<[u8]>::to_vec), ..Self::default() }
    }

    /// One that has no rows, and only says that they were not gathered.
    pub fn abandoned() -> Self {
        Self { ceiling: Some(Vec::new()), ..Self::default() }
    }

    /// Whether it has the `demand` rows that follow a position, or all that there are.
    pub fn serves(&self, position: &[u8], demand: usize) -> bool {
        let is_tie = |one: &Row, next: &Row| one.split(&self.bytes).0 == next.split(&self.bytes).0;
        let mut ties = self.rows[self.count_up_to(position)..].chunk_by(is_tie);
        self.floor.as_deref() <= Some(position) && (self.ceiling.is_none() || ties.nth(demand).is_some())
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() + self.rows.len() * size_of::<Row>()
    }

    /// The positions after `after`, each with its item's key.
    pub fn rows_after(&self, after: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.rows_from(self.count_up_to(after))
    }

    /// The same for all but the first `count`.
    pub fn rows_from(&self, count: usize) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.rows.iter().skip(count).map(|row| row.split(&self.bytes))
    }

    /// How many rows are not after a position.
    pub fn count_up_to(&self, position: &[u8]) -> usize {
        self.rows.partition_point(|row| row.split(&self.bytes).0 <= position)
    }

    pub fn push(&mut self, position: &[u8], key: &[u8]) {
        if Some(position) <= self.floor.as_deref() || self.ceiling.as_deref().is_some_and(|ceiling| ceiling <= position)
        {
            return;
        }
        let start = self.bytes.len() as u32;
        [position, key].into_iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.rows.push(Row { position: start..start + position.len() as u32, key_end: self.bytes.len() as u32 });
        if self.bytes() > MAX_BYTES {
            let (bytes, mut rows) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.rows));
            let middle = rows.len() / 2;
            let (lower, ceiling, _) = rows.select_nth_unstable_by_key(middle, |row| row.split(&bytes).0);
            self.ceiling = Some(ceiling.split(&bytes).0.to_vec());
            lower.iter().map(|row| row.split(&bytes)).for_each(|(position, key)| self.push(position, key));
        }
    }

    pub fn sorted(mut self) -> Self {
        self.rows.sort_unstable_by_key(|row| row.split(&self.bytes).0);
        self.bytes.shrink_to_fit();
        self.rows.shrink_to_fit();
        self
    }
}

impl Row {
    fn split<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        bytes[self.position.start as usize..self.key_end as usize].split_at(self.position.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_was_cut_short_serves_only_a_page_of_whole_groups() {
        let mut sequel = Sequel::default();
        (0..6000_u16).for_each(|step| sequel.push(&[(step % 40) as u8], &[0; 8000]));
        let sequel = sequel.sorted();
        let ceiling = usize::from(sequel.ceiling.as_ref().unwrap()[0]);
        assert!(ceiling > 1 && sequel.rows_after(&[]).count() == 150 * ceiling);
        assert!(sequel.serves(&[], ceiling - 1) && !sequel.serves(&[], ceiling));
    }

    #[test]
    fn past_its_limit_it_has_every_position_below_its_ceiling() {
        let mut sequel = Sequel::default();
        (0..5000_u32).for_each(|step| sequel.push(&(step * 2999 % 5000).to_be_bytes(), &[0; 8000]));
        let sequel = sequel.sorted();
        let ceiling = u32::from_be_bytes(sequel.ceiling.clone().unwrap().try_into().unwrap());
        assert!(ceiling > 500 && sequel.bytes() <= MAX_BYTES);
        assert!(
            sequel
                .rows_after(&[0, 0, 0, 9])
                .map(|row| row.0.to_vec())
                .eq((10..ceiling).map(|each| each.to_be_bytes().to_vec()))
        );
    }
}
