PRAGMA application_id = 1213485641;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE accounts (
            name TEXT PRIMARY KEY,
            max_cost_usd REAL,
            max_total_tokens INTEGER,
            period TEXT,
            usual REAL
        ) WITHOUT ROWID;
CREATE TABLE batches (
            run INTEGER NOT NULL,
            position INTEGER NOT NULL,
            data BLOB NOT NULL,
            checksum INTEGER NOT NULL,
            PRIMARY KEY (run, position)
        );
INSERT INTO "batches" VALUES(1,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"a","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-z325faln","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.001178728009108454,1,"m","openai",null,null]]' AS BLOB),4184087260);
INSERT INTO "batches" VALUES(1,1,CAST('[0,["ModelReplied",0.004122909012949094,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"One."},"whole"]]
[0,["RunEnded",{"time":0.004184351011645049,"reason":"answered","answer":"One.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),2224572462);
INSERT INTO "batches" VALUES(2,0,CAST('[0,["WithFiles",["RunBegan",0.0,{"agent":"agent","text":"b","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-z325faln","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2],[[-1,"1752b6cc2b03b941cbd01eb743c18492b229adfc0f3cfccae323b248edd4c2c9","text/plain","a.txt"]]]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0008247600053437054,1,"m","openai",null,null]]' AS BLOB),4258423671);
INSERT INTO "batches" VALUES(2,1,CAST('[0,["ModelFailed",0.0035963440022896975,1,"error",{"input_tokens":0,"output_tokens":0,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"kind":"bad_request","message":"HTTP 400: No files.","status":400,"retryable":false,"retry_after":null,"is_queued":false,"is_unfit":false},""]]
[0,["RunEnded",{"time":0.0036545899929478765,"reason":"model_error","answer":"Stopped because the model failed: HTTP 400: No files. No tool call finished.","exhausted":[],"is_final":false,"store_failure":null},false]]' AS BLOB),1829177621);
INSERT INTO "batches" VALUES(3,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"c","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-z325faln","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0006362890126183629,1,"m","openai",null,null]]' AS BLOB),10743201);
INSERT INTO "batches" VALUES(3,1,CAST('[0,["ModelReplied",0.0016922640206757933,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"Two."},"whole"]]
[0,["RunEnded",{"time":0.0017301210027653724,"reason":"answered","answer":"Two.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),1787486573);
INSERT INTO "batches" VALUES(4,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"x","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-z325faln","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0016067569958977401,1,"m","openai",null,null]]' AS BLOB),3651755925);
INSERT INTO "batches" VALUES(4,1,CAST('[0,["ModelReplied",0.0041256939875893295,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"Other."},"whole"]]
[0,["RunEnded",{"time":0.004194626992102712,"reason":"answered","answer":"Other.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),1150035445);
INSERT INTO "batches" VALUES(5,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"sum","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-z325faln","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0008540740236639977,1,"m","openai",null,null]]' AS BLOB),698352658);
INSERT INTO "batches" VALUES(5,1,CAST('[0,["ModelReplied",0.0019698480027727783,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"","tool_calls":[{"id":"c1","name":"calculator","arguments":{"expression":"6 * 7"}}]},"whole"]]
[0,["RoundBegan"]]
[0,["CallPaused",0,"1-bbdfc2","calculator needs approval",1798920890.3420718]]
[0,["RunEnded",{"time":0.0020940430113114417,"reason":"paused","answer":"Stopped because a call needs approval. No tool call finished.","exhausted":[],"is_final":false,"store_failure":null},false]]' AS BLOB),3857585800);
CREATE TABLE file_uses (
            run INTEGER NOT NULL,
            digest TEXT NOT NULL,
            PRIMARY KEY (run, digest)
        ) WITHOUT ROWID;
INSERT INTO "file_uses" VALUES(2,'1752b6cc2b03b941cbd01eb743c18492b229adfc0f3cfccae323b248edd4c2c9');
CREATE TABLE files (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "files" VALUES('1752b6cc2b03b941cbd01eb743c18492b229adfc0f3cfccae323b248edd4c2c9',CAST('marmalade' AS BLOB));
CREATE TABLE holds (
            owner TEXT NOT NULL,
            number INTEGER NOT NULL,
            account TEXT NOT NULL,
            period TEXT NOT NULL,
            run_id TEXT NOT NULL,
            claim INTEGER NOT NULL,
            tokens INTEGER NOT NULL,
            cost REAL NOT NULL,
            PRIMARY KEY (owner, number, account)
        ) WITHOUT ROWID;
CREATE TABLE runs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            run_id TEXT NOT NULL UNIQUE,
            key TEXT NOT NULL,
            after TEXT,
            rest TEXT NOT NULL DEFAULT 'new',
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            summary BLOB NOT NULL DEFAULT x'',
            batches INTEGER NOT NULL DEFAULT 0,
            seconds REAL NOT NULL DEFAULT 0,
            owner TEXT,
            seen_at REAL NOT NULL,
            claim INTEGER NOT NULL,
            owners_clock REAL
        );
INSERT INTO "runs" VALUES(1,'chat-b67cb1185d4829e0','6ab68b438e931c9e5518106c9749122c',NULL,'finished',1.79892089003169560433e+09,1.79892089003555107114e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,4.12290901294909417629e-03,NULL,1.79892089003555107114e+09,1,44604.57917546);
INSERT INTO "runs" VALUES(2,'chat-800f6ef783c26f22','cf63d23bba317c3388460d16c47048f2','chat-b67cb1185d4829e0','interrupted',1.79892089003856468203e+09,1.79892089004191303258e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":0,"output_tokens":0,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,3.59634400228969752788e-03,NULL,1.79892089004191303258e+09,2,44604.585537719);
INSERT INTO "runs" VALUES(3,'chat-fe28ac1b39c6a1a5','4ceff9c28f870b01c02e4562e3759171','chat-b67cb1185d4829e0','finished',1.79892089004277801514e+09,1.79892089004430627821e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,1.69226402067579329013e-03,NULL,1.79892089004430627821e+09,3,44604.587930348);
INSERT INTO "runs" VALUES(4,'chat-d1c5584f96bc2eb6','475028b008b8db552b138582ccb0f1fb',NULL,'finished',1.7989208903354375362e+09,1.79892089033935952189e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,4.12569398758932948112e-03,NULL,1.79892089033935952189e+09,1,44604.882984358);
INSERT INTO "runs" VALUES(5,'chat-78fdd21c0ccb1c93','bbdfc2782d19714cbc353cb3bd21fd9d','chat-d1c5584f96bc2eb6','paused',1.79892089034051561348e+09,1.79892089034223794929e+09,CAST('{"agent":"agent","usage":{"iterations":1,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[{"id":"1-bbdfc2","name":"calculator","arguments":{"expression":"6 * 7"},"reason":"calculator needs approval","depth":0}]}' AS BLOB),2,1.96984800277277827262e-03,NULL,1.79892089034223794929e+09,2,44604.885863101);
CREATE TABLE spending (
            account TEXT NOT NULL,
            period TEXT NOT NULL,
            tokens INTEGER NOT NULL DEFAULT 0,
            cost REAL NOT NULL DEFAULT 0,
            held_tokens INTEGER NOT NULL,
            held_cost REAL NOT NULL,
            PRIMARY KEY (account, period)
        ) WITHOUT ROWID;
CREATE INDEX runs_by_rest ON runs (rest);
CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_after ON runs (after) WHERE after IS NOT NULL;
CREATE INDEX holds_by_page ON holds (account, period);
CREATE INDEX file_uses_by_digest ON file_uses (digest);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',5);
COMMIT;
