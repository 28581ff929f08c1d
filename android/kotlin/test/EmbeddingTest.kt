import org.junit.Test
import pudu.Engine
import pudu.EngineConfig
import pudu.InvalidRequestException
import pudu.Pooling
import pudu.PromptTooLongException
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse

class EmbeddingTest {
    private fun <T> withBert(pooling: Pooling? = null, block: (Engine) -> T) =
        Engine(EngineConfig(tiny("embed/bert.gguf"), pooling = pooling)).apply { initialize() }.use(block)

    @Test fun aListGivesWhatEachTextGivesAlone() = withBert { engine ->
        val texts = List(300) { "the ferry 🦌 ${it % 7}" }
        val vectors = engine.embed(texts)
        assertEquals(texts.size, vectors.size)
        assertContentEquals(engine.embed(texts.last()), vectors.last())
        assertEquals(1.0, vectors.last().sumOf { it.toDouble() * it }, 1e-5)
        assertEquals(8, engine.embed("a", dimensions = 8).size)
        assertEquals(emptyList(), engine.embed(emptyList()))
        assertFalse(withBert(Pooling.CLS) { it.embed("a") }.contentEquals(engine.embed("a")))
    }

    @Test fun aLongTextIsCutOnlyOnRequest() = withBert { engine ->
        assertEquals(202, engine.countTokens("a ".repeat(200)))
        assertFailsWith<PromptTooLongException> { engine.embed("a ".repeat(200)) }
        assertFailsWith<InvalidRequestException> { engine.complete("a") }
        assertContentEquals(engine.embed("a ".repeat(94)), engine.embed("a ".repeat(200), truncate = true))
    }
}
