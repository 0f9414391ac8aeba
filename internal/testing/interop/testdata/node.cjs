// Arguments: the broker's URL, the queue to send to, and a queue from which to read two CloudEvents.
require("reflect-metadata");
const amqp = require("amqplib");
const { CloudEvent, HTTP } = require("cloudevents");
const { ClientProxyFactory, Transport } = require("@nestjs/microservices");
const { Logger } = require("@nestjs/common");
const { lastValueFrom } = require("rxjs");

const [url, queue, eventQueue] = process.argv.slice(2);

// The SDK has no AMQP 0-9-1 binding, so its HTTP messages are carried with the AMQP binding's prefix.
const renameHeaders = (headers, from, to) => Object.fromEntries(Object.entries(headers).map(([name, value]) => [name.replace(from, to), value]));

async function main() {
  const connection = await amqp.connect(url), channel = await connection.createConfirmChannel();
  for (const mode of ["binary", "structured"]) {
    const { headers, body } = HTTP[mode](new CloudEvent({ id: "1", source: "/" + mode, type: "Test.Event", data: { key: "node " + mode } }));
    channel.sendToQueue(queue, Buffer.from(body), { contentType: headers["content-type"], headers: renameHeaders(headers, /^ce-/, "cloudEvents_") });
  }
  await channel.waitForConfirms();

  Logger.overrideLogger(false);
  const nest = ClientProxyFactory.create({ transport: Transport.RMQ, options: { urls: [url], queue, noAssert: true } });
  await lastValueFrom(nest.emit("Test.Event", { key: "nest" }), { defaultValue: null });
  await nest.close();

  for (let i = 0; i < 2; i++) {
    const { properties, content } = await channel.get(eventQueue, { noAck: true });
    const event = HTTP.toEvent({ headers: { ...renameHeaders(properties.headers, /^cloudEvents:/, "ce-"), "content-type": properties.contentType }, body: content.toString() });
    event.validate();
    console.log(event.id, event.source, event.type, event.partitionkey, event.data.key);
  }
  await connection.close();
}

main();
