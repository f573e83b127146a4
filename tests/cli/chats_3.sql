PRAGMA application_id = 1213485641;
PRAGMA user_version = 3;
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
INSERT INTO "batches" VALUES(1,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"a","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-v1hhqksr","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0012195290182717144,1,"m","openai",null,null]]' AS BLOB),951517082);
INSERT INTO "batches" VALUES(1,1,CAST('[0,["ModelReplied",0.003489054011879489,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"One."},"whole"]]
[0,["RunEnded",{"time":0.0035484420077409595,"reason":"answered","answer":"One.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),21155472);
INSERT INTO "batches" VALUES(2,0,CAST('[0,["WithFiles",["RunBegan",0.0,{"agent":"agent","text":"b","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-v1hhqksr","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2],[[-1,"1752b6cc2b03b941cbd01eb743c18492b229adfc0f3cfccae323b248edd4c2c9","text/plain","a.txt"]]]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.0009044590115081519,1,"m","openai",null,null]]' AS BLOB),1644335495);
INSERT INTO "batches" VALUES(2,1,CAST('[0,["ModelFailed",0.0029517429939005524,1,"error",{"input_tokens":0,"output_tokens":0,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"kind":"bad_request","message":"HTTP 400: No files.","status":400,"retryable":false,"retry_after":null,"is_queued":false,"is_unfit":false},""]]
[0,["RunEnded",{"time":0.0030092690140008926,"reason":"model_error","answer":"Stopped because the model failed: HTTP 400: No files. No tool call finished.","exhausted":[],"is_final":false,"store_failure":null},false]]' AS BLOB),1378492864);
INSERT INTO "batches" VALUES(3,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"c","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-v1hhqksr","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.00066140599665232,1,"m","openai",null,null]]' AS BLOB),1001461238);
INSERT INTO "batches" VALUES(3,1,CAST('[0,["ModelReplied",0.00163686100859195,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"Two."},"whole"]]
[0,["RunEnded",{"time":0.0016739169950596988,"reason":"answered","answer":"Two.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),2543254275);
INSERT INTO "batches" VALUES(4,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"x","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-v1hhqksr","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.001413527992554009,1,"m","openai",null,null]]' AS BLOB),113221297);
INSERT INTO "batches" VALUES(4,1,CAST('[0,["ModelReplied",0.003710534001584165,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"Other."},"whole"]]
[0,["RunEnded",{"time":0.0037684609997086227,"reason":"answered","answer":"Other.","exhausted":[],"is_final":true,"store_failure":null},false]]' AS BLOB),1541357409);
INSERT INTO "batches" VALUES(5,0,CAST('[0,["RunBegan",0.0,{"agent":"agent","text":"sum","history":[],"limits":{"max_iterations":3,"timeout_seconds":120.0,"max_recursion_depth":2,"max_tool_calls":32,"max_total_tokens":null,"max_cost_usd":null,"max_repeated_calls":5,"wrap_up_seconds":0.0},"skill":null,"instructions":null,"priced":false,"fixed_tokens":77,"max_cycle_rounds":1,"needs_approval":["calculator"],"pause_timeout_seconds":604800.0,"output_schema":null,"own_tools":[],"notes":{"folder":"/tmp/project-v1hhqksr","skill":null},"accounts":[],"instructions_checksum":0,"attachments":[],"has_window":false,"last_view":null},null,null,0,2]]
[0,["TurnBegan",[],""]]
[0,["ModelCalled",0.000875655998243019,1,"m","openai",null,null]]' AS BLOB),1196354023);
INSERT INTO "batches" VALUES(5,1,CAST('[0,["ModelReplied",0.0020898469956591725,1,"ok",{"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cache_write_tokens":0,"hidden_tokens":0,"cost_usd":null},null,{"role":"assistant","content":"","tool_calls":[{"id":"c1","name":"calculator","arguments":{"expression":"6 * 7"}}]},"whole"]]
[0,["RoundBegan"]]
[0,["CallPaused",0,"1-2709a5","calculator needs approval",1798920891.0449016]]
[0,["RunEnded",{"time":0.0022114879975561053,"reason":"paused","answer":"Stopped because a call needs approval. No tool call finished.","exhausted":[],"is_final":false,"store_failure":null},false]]' AS BLOB),3619927314);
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
INSERT INTO "runs" VALUES(1,'chat-2e9aaff73c8ed50e','bb7b8a4caaa3990d52f11028f7a97728',NULL,'finished',1.79892089073682427411e+09,1.79892089073999881737e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,3.48905401187948882579e-03,NULL,1.79892089073999881737e+09,1,44605.283623276);
INSERT INTO "runs" VALUES(2,'chat-28cd543c7467e2f3','0cee33301c26c4ae4a57c17ad97350db','chat-2e9aaff73c8ed50e','interrupted',1.79892089074325156215e+09,1.79892089074586391441e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":0,"output_tokens":0,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,2.951742993900552392e-03,NULL,1.79892089074586391441e+09,2,44605.289488914);
INSERT INTO "runs" VALUES(3,'chat-c0d950f228f5e765','c6e375f0aaafc126dce01aa5089e0b24','chat-2e9aaff73c8ed50e','finished',1.7989208907467520237e+09,1.79892089074816083913e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,0.00163686100859195,NULL,1.79892089074816083913e+09,3,44605.291785159);
INSERT INTO "runs" VALUES(4,'chat-004ec2aacf4afd25','ebfeda70831458cb0ec588e1397a6ccb',NULL,'finished',1.79892089103850388526e+09,1.79892089104207897193e+09,CAST('{"agent":"agent","usage":{"iterations":0,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[]}' AS BLOB),2,3.71053400158416479825e-03,NULL,1.79892089104207897193e+09,1,44605.585703535);
INSERT INTO "runs" VALUES(5,'chat-a894774f623b3e0c','2709a5155df3e6eecd5a521f00423546','chat-004ec2aacf4afd25','paused',1.79892089104323697097e+09,1.79892089104506778716e+09,CAST('{"agent":"agent","usage":{"iterations":1,"tool_calls":0,"model_calls":1,"input_tokens":10,"output_tokens":5,"cached_input_tokens":0,"cost_usd":null,"max_depth":0,"hidden_tokens":0},"pending":[{"id":"1-2709a5","name":"calculator","arguments":{"expression":"6 * 7"},"reason":"calculator needs approval","depth":0}]}' AS BLOB),2,2.08984699565917253494e-03,NULL,1.79892089104506778716e+09,2,44605.588692814);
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
