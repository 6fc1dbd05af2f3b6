// Streams an answer from the native gRPC API.
//   npm install --no-save @grpc/grpc-js @grpc/proto-loader
//   node stream.js ADDRESS PROMPT [IMAGE]
const fs = require("node:fs");
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, text, image] = process.argv.slice(2);
const proto = loader.loadSync(path.join(__dirname, "../../protos/inference.proto"), { defaults: true });
const { Inference } = grpc.loadPackageDefinition(proto).shardline.v1;
const client = new Inference(address, grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.SHARDLINE_API_KEY) metadata.set("authorization", `Bearer ${process.env.SHARDLINE_API_KEY}`);

const parts = image ? [{ image: { data: fs.readFileSync(image) } }, { text }] : [{ text }];
client
  .generateStream({ messages: [{ role: "user", parts }], sampling: { maxTokens: 64, temperature: 0 } }, metadata)
  .on("data", (delta) => process.stdout.write(delta.finishReason ? `${delta.text}\n` : delta.text))
  .on("error", (error) => {
    console.error(error.details);
    process.exitCode = 1;
  });
