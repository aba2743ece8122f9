//! The control plane: secondary indexes.

use super::admin::Administrator;
use crate::{
    model::{IndexDefinition, Name, Result, SecondaryIndex},
    store::Admin,
};

impl Administrator {
    pub async fn create_index(&self, index: &str, paths: &[String], is_unique: bool) -> Result<SecondaryIndex> {
        self.add_index(IndexDefinition::new(index, paths, is_unique)?).await
    }

    pub async fn add_index(&self, definition: IndexDefinition) -> Result<SecondaryIndex> {
        self.change(Admin::CreateIndex(definition.clone()), None).await?.find_index(&definition.name).cloned()
    }

    pub async fn delete_index(&self, index: &str) -> Result<()> {
        self.change(Admin::DeleteIndex(Name::new("index", index)?), None).await.map(drop)
    }
}
