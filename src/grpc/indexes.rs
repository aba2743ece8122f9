//! `AdminService`'s methods for secondary indexes.

use crate::{
    model::{self, Result, SecondaryIndex},
    proto::*,
    service::Call,
};

pub async fn create(call: Call, request: CreateIndexRequest) -> Result<CreateIndexResponse> {
    let created = call.admin(&request.container)?.create_index(&request.index, &request.paths, request.unique).await?;
    Ok(CreateIndexResponse { index: Some(index(&request.container, created)) })
}

pub async fn get(call: Call, request: GetIndexRequest) -> Result<GetIndexResponse> {
    let found = call.monitor(&request.container)?.index(&request.index).await?;
    Ok(GetIndexResponse { index: Some(index(&request.container, found)) })
}

pub async fn list(call: Call, request: ListIndexesRequest) -> Result<ListIndexesResponse> {
    let found = call.monitor(&request.container)?.indexes().await?;
    Ok(ListIndexesResponse { indexes: found.into_iter().map(|each| index(&request.container, each)).collect() })
}

pub async fn delete(call: Call, request: DeleteIndexRequest) -> Result<DeleteIndexResponse> {
    call.admin(&request.container)?.delete_index(&request.index).await.map(|()| DeleteIndexResponse {})
}

fn index(container: &str, SecondaryIndex { definition, state, failure, .. }: SecondaryIndex) -> Index {
    let state = match state {
        model::IndexState::Building => IndexState::Building,
        model::IndexState::Ready => IndexState::Ready,
        model::IndexState::Failed => IndexState::Failed,
        model::IndexState::Deleted => IndexState::Unspecified,
    };
    Index {
        name: definition.name.to_string(),
        container: container.to_owned(),
        paths: definition.paths.into_iter().map(|path| path.text).collect(),
        unique: definition.is_unique,
        state: state.into(),
        failure: failure.filter(|_| state == IndexState::Failed).unwrap_or_default(),
    }
}
