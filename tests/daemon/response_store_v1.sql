-- A response store in format version 1. Every later release must read it, so never edit this file.
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = 1835881043;
PRAGMA user_version = 1;

CREATE TABLE pieces (digest BLOB PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE links (digest BLOB PRIMARY KEY, earlier BLOB NOT NULL, piece BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE responses (used INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, piece BLOB NOT NULL, link BLOB NOT NULL);
CREATE TABLE settings (response TEXT, name TEXT, piece BLOB NOT NULL, PRIMARY KEY (response, name)) WITHOUT ROWID;
CREATE INDEX links_by_earlier ON links (earlier);
CREATE INDEX links_by_piece ON links (piece);
CREATE INDEX responses_by_link ON responses (link);
CREATE INDEX settings_by_piece ON settings (piece);

INSERT INTO pieces VALUES
(x'3267c3554b2805a624ea86dbedb58231', CAST('{"role":"user","content":[{"type":"text","text":"Weather in Tromsø?"}]}' AS BLOB)),
(x'1f883355c027d6b9e0276fabab8fef3e', CAST('{"id":"fc_a_0","type":"function_call","call_id":"call_1","name":"weather","arguments":"{}"}' AS BLOB)),
(x'c98ff3f069807b53e542fbb742ef04b7', CAST('{"type":"function_call_output","call_id":"call_1","output":[{"type":"text","text":"sunny"}]}' AS BLOB)),
(x'e31684eca2f007988678a4057d2f71ae', CAST('{"id":"msg_b_0","type":"message","role":"assistant","content":[{"type":"output_text","text":"It is sunny."}]}' AS BLOB)),
(x'37d14246294e9f4fae9adfdb8549cfc4', CAST('{"id":"resp_a","object":"response","status":"completed","output":[{"id":"fc_a_0","type":"function_call","call_id":"call_1","name":"weather","arguments":"{}"}]}' AS BLOB)),
(x'de5d7b34dae07057d5ada68f589a62cc', CAST('{"id":"resp_b","object":"response","status":"completed","output":[{"id":"msg_b_0","type":"message","role":"assistant","content":[{"type":"output_text","text":"It is sunny."}]}]}' AS BLOB)),
(x'fecef222d7732bb717f79edfbfe00570', CAST('"Be brief."' AS BLOB));

INSERT INTO links VALUES
(x'ca1e55407e84664c24f54ca6021cb746', x'', x'3267c3554b2805a624ea86dbedb58231'),
(x'eb0c666bd1423f4e7502a8478e67db3d', x'ca1e55407e84664c24f54ca6021cb746', x'1f883355c027d6b9e0276fabab8fef3e'),
(x'466aba3a10763096da328aff5c7de0c6', x'eb0c666bd1423f4e7502a8478e67db3d', x'c98ff3f069807b53e542fbb742ef04b7'),
(x'c4ffc07019111ecbb930b687365d3cfb', x'466aba3a10763096da328aff5c7de0c6', x'e31684eca2f007988678a4057d2f71ae');

INSERT INTO responses VALUES
(1, 'resp_a', x'37d14246294e9f4fae9adfdb8549cfc4', x'eb0c666bd1423f4e7502a8478e67db3d'),
(2, 'resp_b', x'de5d7b34dae07057d5ada68f589a62cc', x'c4ffc07019111ecbb930b687365d3cfb');

INSERT INTO settings VALUES
('resp_a', 'instructions', x'fecef222d7732bb717f79edfbfe00570'),
('resp_b', 'instructions', x'fecef222d7732bb717f79edfbfe00570');
