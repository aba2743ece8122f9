-- Large bodies are written several times faster with lz4 than with the default. It applies to new rows, and so
-- rewrites nothing. A server before version 14, or one that was built without lz4, keeps its default.
DO $$ BEGIN
    EXECUTE 'ALTER TABLE lapsedb.items ALTER body SET COMPRESSION lz4';
    EXECUTE 'ALTER TABLE lapsedb.events ALTER body SET COMPRESSION lz4';
    EXECUTE 'ALTER TABLE lapsedb.bodies ALTER body SET COMPRESSION lz4';
EXCEPTION WHEN syntax_error OR feature_not_supported THEN NULL;
END $$;
