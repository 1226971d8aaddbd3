-- A store as glasspool 0.1.0 left it when it was killed.
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1196454772;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE counts (
    pool TEXT, task TEXT, state TEXT, jobs INTEGER, PRIMARY KEY (pool, task, state)
) WITHOUT ROWID;
INSERT INTO "counts" VALUES('mail','fail','dead',1);
INSERT INTO "counts" VALUES('mail','fail','ready',0);
INSERT INTO "counts" VALUES('mail','hang','ready',0);
INSERT INTO "counts" VALUES('mail','send','ready',2);
INSERT INTO "counts" VALUES('mail','send','scheduled',1);
CREATE TABLE heads (
    pool TEXT, task TEXT, key TEXT, priority NUMERIC, id INTEGER, PRIMARY KEY (pool, task, key)
) WITHOUT ROWID;
INSERT INTO "heads" VALUES('mail','send','',5,4);
CREATE TABLE inbox (
    pool TEXT, at REAL, task TEXT, key TEXT, priority REAL, delay REAL, payload TEXT, notes TEXT
);
INSERT INTO "inbox" VALUES('other',1.7990420264145359993e+09,'send','',0.0,0.0,'[["elsewhere"],{}]','');
INSERT INTO "inbox" VALUES('mail',1.79904202591211080551e+09,'send','',0.0,0.0,'[["unfiled"],{}]','');
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT, owner INTEGER, at REAL, pool TEXT, task TEXT,
    key TEXT, priority NUMERIC, size INTEGER, notes TEXT, letter TEXT, payload TEXT
);
INSERT INTO "jobs" VALUES(1,'dead',NULL,1.79904202590472960472e+09,'mail','fail','',0,8,'','{"summary": "ValueError: no such address", "traceback": "Traceback (most recent call last):\n  File \"app.py\", line 8, in fail\n    def fail(n): raise ValueError(\"no such address\")\n                 ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\nValueError: no such address\n", "time": 1799042025.9045875, "attempts": 1, "label": null}','[[1],{}]');
INSERT INTO "jobs" VALUES(2,'taken',42585685363524234,1.79904202590557718277e+09,'mail','hang','',0,8,'',NULL,'[[2],{}]');
INSERT INTO "jobs" VALUES(3,'ready',NULL,1.79904202591211080551e+09,'mail','send','',0,14,'',NULL,'[["first"],{}]');
INSERT INTO "jobs" VALUES(4,'ready',NULL,1.79904202591308379173e+09,'mail','send','',5,15,'{"options":{"label":"urgent"}}',NULL,'[["urgent"],{}]');
INSERT INTO "jobs" VALUES(5,'scheduled',NULL,2.79904202591330051422e+09,'mail','send','',0,14,'',NULL,'[["later"],{}]');
CREATE TABLE kept (
    pool TEXT, key TEXT, expires REAL, value TEXT, PRIMARY KEY (pool, key)
);
CREATE TABLE owners (id INTEGER PRIMARY KEY, pool TEXT, tasks TEXT);
INSERT INTO "owners" VALUES(42585685363524234,'mail','["fail", "hang"]');
CREATE INDEX ready ON jobs (pool, task, key, priority DESC) WHERE state = 'ready';
CREATE INDEX scheduled ON jobs (pool, task, at) WHERE state = 'scheduled';
CREATE INDEX taken ON jobs (owner) WHERE state = 'taken';
CREATE INDEX dead ON jobs (pool, at) WHERE state = 'dead';
CREATE INDEX best_heads ON heads (pool, task, priority DESC, id);
CREATE INDEX expiring ON kept (expires);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',5);
COMMIT;
