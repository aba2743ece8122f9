//! Writes the file of one [`Table`] from entries that are pushed in order.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{
    block::BlockBuilder,
    cache::Cache,
    entry::{Entry, Form},
    folder::{DataFile, Folder},
    index::{Extent, IndexBuilder},
    table::{FILTER_PAGE_BYTES, Footer, Page, Table, TableHandle},
};
use crate::model::{Error, Result};

/// A page this small is fetched from memory in little more time than one cache line.
const INDEX_PAGE_BYTES: usize = 1024;
/// With long keys an index page grows beyond that to hold this many, so that pages stay few.
const FEWEST_CHILDREN: usize = 16;

pub struct TableWriter<'a> {
    folder: &'a Folder,
    file: Arc<DataFile>,
    number: u64,
    /// Its bytes are those that follow what has been written to the file.
    blocks: BlockBuilder,
    /// The index page that is being filled.
    index: IndexBuilder,
    /// The separators of the finished pages of the index level that is being built.
    separators: Vec<Vec<u8>>,
    references: BTreeMap<u64, u64>,
    footer: Footer,
}

impl<'a> TableWriter<'a> {
    pub fn new(folder: &'a Folder, file: Arc<DataFile>, number: u64, most_entries: usize) -> Self {
        let (index, separators, references, footer) = Default::default();
        Self { folder, file, number, blocks: BlockBuilder::new(most_entries), index, separators, references, footer }
    }

    pub fn bytes(&self) -> u64 {
        self.file.length() + self.blocks.bytes.len() as u64
    }

    pub fn entry_count(&self) -> usize {
        self.blocks.entry_count
    }

    pub fn last_key(&self) -> &[u8] {
        &self.blocks.last_key
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        if self.blocks.entry_count == 0 {
            self.footer.first_key = entry.key.to_vec();
        }
        self.footer.tombstone_count += usize::from(entry.form == Form::Tombstone);
        if self.blocks.push(entry)? {
            self.end_block();
            if self.blocks.bytes.len() as u64 >= self.folder.mib {
                self.write()?;
            }
        }
        Ok(())
    }

    /// Notes that an entry points at `bytes` of the segment that begins at `segment_start`.
    pub fn reference(&mut self, segment_start: u64, bytes: u32) {
        *self.references.entry(segment_start).or_default() += u64::from(bytes);
    }

    pub fn finish(mut self, cache: Arc<Cache>) -> Result<Table> {
        self.end_block();
        self.end_index_page();
        self.footer.leaf_count = self.footer.index.len();
        while self.separators.len() > 1 {
            let first_child = (self.footer.index.len() - self.separators.len()) as u64;
            for (separator, start) in mem::take(&mut self.separators).iter().zip(first_child..) {
                self.index.push(separator, Extent { start, ..Extent::default() });
                self.end_index_page_if_full();
            }
            self.end_index_page();
        }

        let filter = self.blocks.take_filter().0;
        self.footer.filter = filter.chunks(FILTER_PAGE_BYTES).map(|page| Page::at(self.add(page))).collect();
        self.footer.filter_bytes = filter.len();
        self.footer.entry_count = self.blocks.entry_count;
        self.footer.last_key = mem::take(&mut self.blocks.last_key);
        self.footer.references = mem::take(&mut self.references).into_iter().collect();
        let footer = self.add(&postcard::to_stdvec(&self.footer).map_err(Error::internal)?);
        self.write()?;
        Ok(Table::new(TableHandle { number: self.number, footer }, self.footer, self.file, cache))
    }

    fn end_block(&mut self) {
        if let Some(block) = self.blocks.end_block() {
            self.index.push(block.separator, Extent::of(self.file.length() + block.start as u64, block.bytes));
            self.end_index_page_if_full();
        }
    }

    fn end_index_page_if_full(&mut self) {
        if self.index.bytes() >= INDEX_PAGE_BYTES && self.index.child_count() >= FEWEST_CHILDREN {
            self.end_index_page();
        }
    }

    fn end_index_page(&mut self) {
        let index = mem::take(&mut self.index);
        if index.child_count() > 0 {
            self.separators.push(index.first_separator().to_vec());
            let page = Page::at(self.add(&index.finish()));
            self.footer.index.push(page);
        }
    }

    fn add(&mut self, bytes: &[u8]) -> Extent {
        let extent = Extent::of(self.bytes(), bytes);
        self.blocks.bytes.extend_from_slice(bytes);
        extent
    }

    fn write(&mut self) -> Result<()> {
        self.folder.append(&self.file, &self.blocks.bytes)?;
        self.blocks.bytes.clear();
        Ok(())
    }
}
